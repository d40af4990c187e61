# Built by `kbuild build kernels_py --format conda`, which supplies the variants and BUILD_VERSION.
{% set with_cuda = cuda_compiler_version != "None" %}
{% set variant = "cuda" ~ cuda_compiler_version.replace(".", "") if with_cuda else "cpu" %}

package:
  name: kernels-py
  version: "{{ environ['BUILD_VERSION'] }}"

source:
  path: ../../..

build:
  number: 0
  string: {{ variant }}_py{{ py }}_h{{ PKG_HASH }}_{{ PKG_BUILDNUM }}
  script: $PYTHON -m pip install ./kernels_py --no-deps --no-build-isolation --no-index -v
  ignore_run_exports_from:
    # These pin one torch release, and the stable ABI serves them all.
    - pytorch
    - libtorch
  missing_dso_whitelist:
    - "*/libtorch*.so"

requirements:
  build:
    - {{ compiler('c') }}
    - {{ compiler('cxx') }}
    - {{ stdlib('c') }}
    {% if kbuild_cuda == "conda" %}
    - {{ compiler('cuda') }}
    {% endif %}
    - cmake
    - ninja
  host:
    - python
    - pip
    - scikit-build-core
    - pytorch {{ pytorch }}.* cpu*
  run:
    - python
    - pytorch >=2.10{{ " cuda*" if with_cuda else "" }}
    {% if with_cuda %}
    - __cuda >={{ cuda_compiler_version.split(".")[0] }}
    {% endif %}

about:
  license: MIT
  license_file: LICENSE
  summary: Fast PyTorch operators for point clouds, rendering and reductions
