site_name: pytest-c10d
site_dir: build/site
strict: true
# So that the pages open from the disk too.
use_directory_urls: false
theme:
  name: readthedocs
  # It would come from another site.
  highlightjs: false
extra_css: [tables.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/script.md
      - tutorials/tests.md
      - tutorials/backend.md
  - Testing code:
      - writing-tests.md
      - training.md
      - diagnosis.md
      - migrating.md
      - ci.md
      - troubleshooting.md
  - Finding a cluster's bugs:
      - comparing.md
      - silent-bugs.md
      - pretend-gpus.md
      - nccl-rules.md
      - shake.md
  - Checking a backend:
      - backends.md
      - stores.md
  - Reference:
      - api.md
      - options.md
      - commands.md
      - reports.md
  - Background:
      - real-launch.md
      - coverage.md
      - known-defects.md
      - platforms.md
      - benchmarks.md
      - architecture.md
