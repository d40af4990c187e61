# kbuild itself holds no native code: `conda-build packaging/recipes/kbuild -c conda-forge`.
{% set project = load_file_data("../../../pyproject.toml", from_recipe_dir=True)["project"] %}
{% set version = load_file_regex(load_file="../../kbuild/__init__.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{% set conda_names = {"installer": "python-installer", "isal": "python-isal"} %}

package:
  name: kbuild
  version: "{{ version }}"

source:
  path: ../../..

build:
  noarch: python
  number: 0
  script: python -m pip install . --no-deps --no-build-isolation --no-index
  entry_points:
    - kbuild = kbuild.cli:main

requirements:
  host:
    - python {{ project["requires-python"] }}
    - hatchling
    - pip
  run:
    - python {{ project["requires-python"] }}
    {% for requirement in project["dependencies"] %}
    {% set name, _, oldest = requirement.partition(";")[0].partition(">=") %}
    - {{ conda_names.get(name, name) }} >={{ oldest }}
    {% endfor %}

test:
  commands:
    - kbuild plan --python 3.12 --torch 2.11 --accel cpu

about:
  license: MIT
  license_file: LICENSE
  summary: {{ project["description"] }}
