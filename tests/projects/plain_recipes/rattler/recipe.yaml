package:
  name: plain
  version: "1.0"

source:
  path: ..

build:
  script: python -m pip install . --no-deps --no-build-isolation --no-index

requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
  host:
    - python
    - pip
    - setuptools
    - pytorch ${{ pytorch }}.* cpu*
  run:
    - python
