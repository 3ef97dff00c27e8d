from skyrl_agent.inputs.schema import flattened


def test_an_empty_section_has_a_key_only_if_it_is_kept():
    values = {"a": {"b": 1, "c": {}}, "d": None}
    assert dict(flattened(values)) == {"a.b": 1, "d": None}
    assert dict(flattened(values, "x.", keep_empty=True)) == {"x.a.b": 1, "x.a.c": {}, "x.d": None}
