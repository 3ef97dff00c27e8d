"""The host stand-in: this machine's programs and libraries, in a root that holds nothing else of it."""

import contextlib
import io
import os
import stat
from pathlib import Path

from skyrl_agent.integrations.harbor.sandboxes.local.cache import Cache, digest
from skyrl_agent.integrations.harbor.sandboxes.local.files import Root
from skyrl_agent.integrations.harbor.sandboxes.local.mounts import SITE_FOLDERS, Image, Layering
from skyrl_agent.threads import in_thread

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# What programs need of /etc. A list of what to take cannot miss a secret, as a list of what to hide would.
_ETC = (
    *("alternatives", "debian_version", "groff", "java-*", "ld.so.cache", "ld.so.conf*", "magic", "mime.types"),
    *("os-release", "protocols", "services", "terminfo"),
    *("ssl/certs/ca-certificates.crt", "pki/tls/certs/ca-bundle.crt"),
)
_FOLDERS = (
    *("etc", "home", "media", "mnt", "opt", "root", "run", "srv", "var/cache", "var/lib", "var/log"),
    *SITE_FOLDERS,
    *(f"usr/local/{name}" for name in ("bin", "etc", "include", "lib", "sbin", "share", "src")),
)
_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/profile": 'if [ -n "$BASH" ] && [ -n "$PS1" ]; then PS1=\'\\u@\\h:\\w\\$ \'; fi\n',
}
_WRITABLE_DEPTH = 3  # reaches /usr/lib/python3/dist-packages


def system_folders() -> tuple[str, ...]:
    return tuple(name for name in _SYSTEM if Path("/", name).is_dir() and not Path("/", name).is_symlink())


async def host_image(cache: Cache, layering: Layering) -> Image:
    folders = system_folders()
    etc = sorted(path for pattern in _ETC for path in Path("/etc").glob(pattern) if path.exists())
    shadowed = [
        name for name in folders if layering is Layering.OVERLAY and Path("/", name).stat().st_uid != os.geteuid()
    ]
    # Installing or removing a package touches one of these.
    versions = [(str(path), path.stat().st_mtime_ns) for path in (*etc, Path("/usr/bin"))]

    def fill(layer: Path) -> None:
        _make_root(layer / "root", etc)
        for name in shadowed:
            _shadow_folders(Path("/", name), layer / name, _WRITABLE_DEPTH)

    layer = await cache.image_folder(
        digest("host", _FILES, folders, shadowed, versions), lambda path: in_thread(fill, path)
    )
    return Image((layer,), host_folders=folders)


def _make_root(path: Path, etc: list[Path]) -> None:
    path.mkdir()
    with contextlib.closing(Root(path)) as root:
        for name in _FOLDERS:
            root.make_dir(name, 0o755)
        for name in ("tmp", "var/tmp"):
            root.make_dir(name, 0o1777)
        for name in _SYSTEM:
            if Path("/", name).is_symlink():
                root.link(name, str(Path("/", name).readlink()))
        root.link("var/run", "/run")
        root.link("etc/mtab", "/proc/self/mounts")
        for name, text in _FILES.items():
            root.write(name, io.BytesIO(text.encode()))
        for source in filter(_is_public, etc):
            if source.is_dir():
                root.put_tree(source, str(source), _is_public)
            else:
                root.put_file(source, str(source))


def _is_public(path: Path) -> bool:
    return bool(path.lstat().st_mode & stat.S_IROTH)


def _shadow_folders(source: Path, target: Path, depth: int) -> None:
    """Empty twins of the host's folders. An overlay takes a folder's owner from its top layer, so we may write."""
    target.mkdir()
    if depth and str(source).lstrip("/") not in SITE_FOLDERS:
        with contextlib.suppress(PermissionError), os.scandir(source) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK | os.X_OK):
                    _shadow_folders(source / entry.name, target / entry.name, depth - 1)
