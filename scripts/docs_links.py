"""MkDocs hooks for the files outside docs/, so that the same links work in the repository and on the site.

README.md becomes the home page. Any other file that a page links to, such as a notebook or a source file, is copied
into the site. A link to a file that does not exist is left as it is, so MkDocs reports it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
DOCS, README = ROOT / "docs", ROOT / "README.md"
LINK_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", abs_src_path=str(README)))
    for page in files.documentation_pages():
        _redirect_links(page, files, config)
    return files


def _redirect_links(page: File, files: Files, config: MkDocsConfig) -> None:
    folder = (README if page.src_uri == "index.md" else DOCS / page.src_uri).parent

    def redirect(link: re.Match[str]) -> str:
        target = (folder / link[0]).resolve()
        if not target.is_file():
            return link[0]
        uri = _uri_on_site(target)
        if files.get_file_from_path(uri) is None:
            files.append(File.generated(config, uri, abs_src_path=str(target)))
        return posixpath.relpath(uri, posixpath.dirname(page.src_uri) or ".")

    page.content_string = LINK_PATH.sub(redirect, page.content_string)


def _uri_on_site(path: Path) -> str:
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # A browser shows a .txt file, where it would download a source file. A notebook is meant to be downloaded.
    return f"repository/{path.relative_to(ROOT).as_posix()}{'' if path.suffix == '.ipynb' else '.txt'}"
