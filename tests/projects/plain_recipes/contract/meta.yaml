package:
  name: plain
  version: "{{ environ['BUILD_VERSION'] }}"

source:
  path: "{{ environ['SOURCE_ROOT_DIR'] }}"

build:
  string: py{{ py }}_{{ environ['CU_VERSION'] }}_pyt{{ environ['PYTORCH_VERSION_NODOT'] }}
  script: python -m pip install . --no-deps --no-build-isolation --no-index
  script_env:
    - CUDA_HOME
    - FORCE_CUDA
    - NVCC_FLAGS

requirements:
  build:
    {{ environ.get('CONDA_CUDA_TOOLKIT_BUILD_CONSTRAINT1', '') }}
    {{ environ.get('CONDA_CUDA_TOOLKIT_BUILD_CONSTRAINT2', '') }}
    {{ environ['CONDA_CUB_CONSTRAINT'] }}
  host:
    - python
    - pip
    {{ environ['SETUPTOOLS_CONSTRAINT'] }}
    {{ environ['CONDA_PYTORCH_BUILD_CONSTRAINT'] }}
    {{ environ['CONDA_PYTORCH_MKL_CONSTRAINT'] }}
    {{ environ['CONDA_CUDATOOLKIT_CONSTRAINT'] }}
    {{ environ['CONDA_CPUONLY_FEATURE'] }}
  run:
    - python
    {{ environ['CONDA_PYTORCH_CONSTRAINT'] }}
    {{ environ['CONDA_CUDATOOLKIT_CONSTRAINT'] }}

test:
  imports:
    - plain
