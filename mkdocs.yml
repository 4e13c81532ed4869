site_name: sdekern
site_description: Fused kernels for sampling from diffusion models and measuring their likelihood
site_dir: build/site
use_directory_urls: false # the site also opens from the file system
strict: true

theme:
  name: readthedocs
  highlightjs: false # it loads from the network

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - tools/mkdocs_hooks.py

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that a Git host gives to headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify
        kwds:
          case: lower

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: ["."]
          options:
            allow_inspection: false
            docstring_style: google
            docstring_section_style: list
            extensions:
              - tools/griffe_options.py
              - unpack_typeddict
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Models:
      - your-network.md
      - solvers.md
      - seeds.md
      - likelihood.md
  - Fewer network calls:
      - pipelines.md
      - serving.md
      - calibration.md
  - Custom loops:
      - stepping.md
      - particles.md
      - policy-gradients.md
      - small-networks.md
  - Integration:
      - drop-ins.md
      - command-line.md
      - gpu.md
  - Benchmarks:
      - benchmarks-plans.md
      - benchmarks-calibration.md
      - performance.md
      - benchmarks-likelihood.md
      - benchmarks-gpu.md
  - Reference:
      - api.md
      - file-formats.md
      - mathematics.md
      - architecture.md
      - CHANGELOG.md
