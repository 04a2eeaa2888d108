site_name: jaxact
# `make docs` gathers the pages here, laid out as in the repository so that their links hold.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

nav:
  - Overview: README.md
  - docs/sigmoid-or-softmax.md
  - Moving over: docs/migrating.md
  - docs/reference.md
  - docs/api.md
  - docs/models.md
  - docs/numerics.md
  - docs/kernels.md
  - docs/sharding.md
  - docs/performance.md
  - docs/architecture.md
  - docs/back-ends.md
  - CHANGELOG.md

theme:
  font: false
  features: [content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            show_overloads: false
            show_source: false
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
