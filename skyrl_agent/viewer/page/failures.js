// The episodes that did not pass cleanly, grouped by cause.

import { badge, choice, field, filters, input, PHASES, range, table } from "./controls.js";
import { el, slot } from "./dom.js";
import { ask, link } from "./links.js";
import { figure, stepsOf } from "./text.js";

const KINDS = {
  failed: "something other than the agent broke, so there is no reward",
  tampered: "the agent did something that could sway its tests",
  wrecked: "the agent broke its harness or the tests",
  truncated: "the agent ran into a limit, and did not pass",
  wrong: "the agent finished, and did not pass",
};

function draw({ total, causes, query }) {
  if (!total) return el("p.faint", "No episode failed, tampered or fell short.");
  const rows = causes.map(({ cause, episodes, tasks, first, last }) => {
    const [kind] = cause.split(":");
    const detail = (kind === "truncated" ? "ran out of " : "") + cause.slice(kind.length + 2);
    return [
      badge(kind),
      el("a.wraps", { href: link("episodes", { ...query, cause }) }, detail || "no message"),
      [el("span.share", el("i", { style: { width: `${(100 * episodes) / causes[0].episodes}%` } })), figure(episodes)],
      figure(tasks),
      stepsOf([first, last]),
    ];
  });
  return [
    table(["kind", "cause", "episodes", "tasks", "steps"], rows),
    total > causes.length && el("p.faint", `These are the commonest of ${figure(total)} causes.`),
    el(
      "dl.key",
      Object.entries(KINDS).map(([kind, meaning]) => [el("dt", badge(kind)), el("dd", meaning)]),
    ),
  ];
}

export function failures() {
  const form = filters(
    field("Task", input("task", "part of its name")),
    field("Phase", choice("phase", PHASES)),
    range("Step", "step"),
  );
  const list = slot(draw);
  async function load(query) {
    const found = await ask("failures", query);
    return () => list.show({ ...found, query });
  }
  return { node: el("div", form, list), load };
}
