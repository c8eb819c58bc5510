name: Parity
description: Did these two training runs do the same thing, and if not, where and why?
inputs:
  args:
    description: The verb and its arguments, such as diff --rev HEAD^ 'python train.py'. They are not given to a shell.
    required: true
  working-directory:
    description: Where to run.
    default: .
  parity:
    description: A parity command that is already installed. By default the tool is installed apart, with no frameworks.
    default: ""
  artifact:
    description: The name under which the report is uploaded. Empty for no upload.
    default: parity
outputs:
  verdict:
    description: identical, close, equivalent, diverged or inconclusive.
    value: ${{ steps.run.outputs.verdict }}
  out:
    description: The run folder.
    value: ${{ steps.run.outputs.out }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.11"
        update-environment: false # The job's own python must stay the one that trains.
    - id: install
      if: inputs.parity == ''
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        folder=$(mktemp -d "$RUNNER_TEMP/parity-tool-XXXXXX")
        "$PYTHON" -I -m venv "$folder"
        "$folder/bin/python" -I -m pip install --quiet -c "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH/tool"
        echo "parity=$folder/bin/parity" >> "$GITHUB_OUTPUT"
    - id: run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env: # Inputs travel in variables. Written into the script, they would be run as code.
        PARITY_ACTION_PYTHON: ${{ steps.python.outputs.python-path }}
        PARITY_ACTION_COMMAND: ${{ inputs.parity || steps.install.outputs.parity }}
        PARITY_ACTION_ARGS: ${{ inputs.args }}
      run: exec "$PARITY_ACTION_PYTHON" -I "$GITHUB_ACTION_PATH/tool/action.py"
    - if: always() && inputs.artifact != '' && steps.run.outputs.out != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: |
          ${{ steps.run.outputs.out }}/report.html
          ${{ steps.run.outputs.out }}/result.json
        if-no-files-found: ignore
        overwrite: true
