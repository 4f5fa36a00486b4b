site_name: jaxattn
site_description: FlashAttention for JAX
site_dir: build/site
use_directory_urls: false  # The built pages open without a server.
strict: true

theme:
  name: readthedocs
extra_css: [extra.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Sources are parsed, not imported, so the build needs neither JAX nor the handler.
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_", "^__(call|getitem)__$"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Guide:
      - guide/attention.md
      - guide/migrating.md
      - guide/masks-and-modifiers.md
      - guide/recipes.md
      - guide/frameworks.md
      - guide/decoding.md
      - guide/serving.md
      - guide/mla.md
      - guide/sharding.md
      - guide/context-parallelism.md
      - guide/export.md
      - guide/gguf.md
      - guide/metal.md
      - guide/examples.md
  - Reference:
      - jaxattn: reference/api.md
      - jaxattn.gguf: reference/gguf.md
      - jaxattn.flax and jaxattn.equinox: reference/frameworks.md
      - reference/implementations.md
      - reference/numerics.md
      - reference/modifiers.md
      - reference/environment.md
      - reference/command-line.md
  - Performance:
      - performance/benchmarks.md
      - performance/method.md
      - performance/profiles.md
      - performance/ring-attention.md
  - Internals:
      - internals/architecture.md
      - internals/masking.md
      - internals/hopper.md
      - internals/large-heads.md
      - internals/portable.md
      - internals/captured-gradients.md
      - internals/tangents.md
      - internals/decoding.md
      - internals/ragged.md
      - internals/mla.md
      - internals/materialized.md
      - internals/quant-matmul.md
      - internals/metal.md
      - internals/testing.md
      - internals/simulator.md
