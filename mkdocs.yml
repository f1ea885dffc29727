# `make docs` builds the manual into site/. Any warning, such as for a broken link or anchor, fails the build.
site_name: cukern
site_description: Fast GPU operators that are called as in NumPy
strict: true
use_directory_urls: false  # so that site/index.html can be opened with no server

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md  # README.md, which scripts/docs_links.py brings in
  - Getting started:
      - Installing: install.md
      - A ten-minute tutorial: tutorial.md
      - Coming from PyTorch or JAX: from_pytorch_or_jax.md
      - Conventions: conventions.md
  - Operators and gradients:
      - Operators: operators.md
      - Gradients: gradients.md
      - Fusing a formula: fuse.md
      - Random numbers: random.md
      - Quantisation: quantization.md
      - Mixtures of experts: experts.md
      - Capture: capture.md
      - Tools: tools.md
  - Attention:
      - Attention: attention.md
      - Score and mask functions: attention_functions.md
      - Decoding: decoding.md
      - PyTorch and transformers: torch.md
  - Models and training:
      - Models: models.md
      - Generation: generation.md
      - The megakernel VM: vm.md
      - Optimizers: optimizers.md
      - Training: training.md
  - Several GPUs:
      - Collectives: distributed.md
      - Tensor parallelism: tensor_parallel.md
  - Speed:
      - Performance: performance.md
  - API reference:
      - reference/cukern.md
      - reference/dist.md
      - reference/models.md
      - reference/optim.md
      - reference/random.md
      - reference/testing.md
      - reference/torch.md
      - reference/tree.md
      - reference/vm.md
  - Internals:
      - Architecture: architecture.md
      - The attention kernels: attention_kernels.md
      - Hopper's attention pipeline: hopper_pipeline.md
      - The GEMM kernels: gemm_kernels.md
      - Adding an operator: adding_an_operator.md
      - Development: development.md

theme:
  name: readthedocs  # it comes with MkDocs
  highlightjs: false  # it would come from the network, so Pygments highlights the code at build time
  navigation_depth: 3

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are GitHub's anchors, so that one link works both here and in the repository.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks:
  - scripts/docs_links.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/docs_reference.py]
            filters: public  # a module's __all__, and a class's names with no underscore
            inherited_members: true
            show_if_no_docstring: true
            members_order: alphabetical
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false

watch: [README.md, cukern]
