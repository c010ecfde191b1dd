# In a clone: conda env create --file environment.yml
name: clustersession
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.15 # Ray has no build for 3.15
  - pytorch>=2.10 # conda takes the CUDA build where it finds a driver
  - pip
  - pip:
      - .[tour]
