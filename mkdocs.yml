# `make site` builds this with Zensical. Nothing in the result is fetched from another host.
site_name: Treadle
docs_dir: build/pages # tools/gather_site.py fills it.
site_dir: build/site

theme:
  font: false # Its fonts would come from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            show_overloads: false
            show_source: false
            show_bases: false
            show_labels: false
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false

nav:
  - Treadle: index.md
  - Start:
      - getting-started.md
      - fit-a-library-model.md
      - train-a-recurrence.md
      - ship-a-function.md
      - examples/index.md
      - coming-from.md
  - Write:
      - control-flow.md
      - More of Python: more-python.md
      - outside.md
      - sizes.md
      - gradients.md
      - other-libraries.md
      - pytorch.md
      - torch.compile and export: torch-compile.md
      - draws.md
      - data.md
  - Tune:
      - The optimiser: optimiser.md
      - kernels.md
      - small-weights.md
      - cuda.md
  - Ship:
      - saved-files.md
      - export.md
      - serving.md
      - stepper.md
      - command-line.md
  - Look up:
      - reference.md
      - api.md
      - Functions: functions.md
      - The library: library.md
      - SciPy: scipy.md
      - numerics.md
      - platforms.md
      - performance.md
      - corpus.md
      - changelog.md
  - Work on Treadle:
      - architecture.md
      - internals.md
      - mechanisms.md
      - file-format.md
      - extending.md
