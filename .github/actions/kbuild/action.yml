name: kbuild
description: Install kbuild from the commit that this action is pinned to, and run one of its commands.

inputs:
  command:
    description: A kbuild command, such as build, test or run. Leave it empty only to put kbuild on PATH.
    default: ""
  project:
    description: The project, as a folder, an sdist, a git URL or a requirement.
    default: ""
  arguments:
    description: Further arguments, one on each line. No shell reads them.
    default: ""

runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
      with:
        enable-cache: false
        tool-dir: ${{ runner.temp }}/kbuild-tool
        tool-bin-dir: ${{ runner.temp }}/kbuild-bin
    - name: Install kbuild
      shell: bash
      run: uv tool install --python '>=3.11.4' -- "$GITHUB_ACTION_PATH/../../.."
    - name: Run kbuild
      if: ${{ inputs.command }}
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        PROJECT: ${{ inputs.project }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        mapfile -t arguments < <(printf '%s\n' "$PROJECT" "$ARGUMENTS" | sed '/^[[:space:]]*$/d')
        kbuild "$COMMAND" "${arguments[@]}"
