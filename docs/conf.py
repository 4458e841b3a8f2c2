"""Sphinx's settings. From the top of the repository: sphinx-build -W docs dist/manual"""

project = html_title = "ohdsi-lite"
extensions = ["myst_parser"]
myst_heading_anchors = 3  # as GitHub makes them, so that one link serves both
highlight_language = "text"
smartquotes = False  # it would turn the hyphens of an option into a dash
html_theme = "furo"
html_show_copyright = html_copy_source = False
html_static_path = html_css_files = ["site.css"]
