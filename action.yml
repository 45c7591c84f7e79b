name: archc verify
description: Check an exported language model against its checkpoint or another export, and name the block at fault.
branding: {icon: check-circle, color: blue}

inputs:
  path:
    description: A bundle, or another tool's graph, engine or folder.
    required: true
  source:
    description: The checkpoint that was exported, as a folder or a hub id.
  against:
    description: Another bundle or export to compare with, or `transformers`.
  max-kl:
    description: The most KL divergence that passes. A quantised graph needs it.
  text:
    description: A file on which to measure that.
  quick:
    description: "`true` for the bounded check."
    default: "false"
  device:
    description: "`cpu` or `cuda`."
  reports:
    description: The folder for verify.xml and verify.html.
    default: archc-reports
  python-version:
    description: Of the environment that archc gets. The job's own Python is left as it is.
    default: "3.12"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - name: Install archc
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        venv="$RUNNER_TEMP/archc-venv"
        [ ! -x "$venv/bin/archc" ] || exit 0
        "$PYTHON" -m venv "$venv"
        extras=""
        if command -v nvidia-smi >/dev/null; then extras="[tensorrt]"; fi
        "$venv/bin/pip" install --quiet "$GITHUB_ACTION_PATH$extras" transformers
    # The inputs reach the script only through the environment, so none of them is ever read as code.
    - name: Verify
      shell: bash
      env:
        SUBJECT: ${{ inputs.path }}
        SOURCE: ${{ inputs.source }}
        AGAINST: ${{ inputs.against }}
        MAX_KL: ${{ inputs.max-kl }}
        TEXT: ${{ inputs.text }}
        QUICK: ${{ inputs.quick }}
        DEVICE: ${{ inputs.device }}
        REPORTS: ${{ inputs.reports }}
      run: |
        flags=("--junit=$REPORTS/verify.xml" "--report=$REPORTS/verify.html")
        [ -z "$SOURCE" ] || flags+=("--source=$SOURCE")
        [ -z "$AGAINST" ] || flags+=("--against=$AGAINST")
        [ -z "$MAX_KL" ] || flags+=("--max-kl=$MAX_KL")
        [ -z "$TEXT" ] || flags+=("--text=$TEXT")
        [ -z "$DEVICE" ] || flags+=("--device=$DEVICE")
        case "$QUICK" in
          [Tt]rue | TRUE) flags+=(--quick) ;;
          [Ff]alse | FALSE | "") ;;
          *) echo "the input 'quick' must be true or false" >&2; exit 2 ;;
        esac
        out=$(mktemp) err=$(mktemp) status=0
        "$RUNNER_TEMP/archc-venv/bin/archc" verify "${flags[@]}" -- "$SUBJECT" >"$out" 2>"$err" || status=$?
        # The output holds names from the graph. The runner must not obey them, nor the page show them as Markdown.
        token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
        echo "::stop-commands::$token"
        cat "$err" "$out"
        echo "::$token::"
        case $status in
          0) verdict="verified" shown=$out ;;
          1) verdict="FAILED" shown=$out ;;
          *) verdict="not verified" shown=$err ;;
        esac
        { printf '### archc: %s\n\n' "$verdict"; tr '\r' '\n' <"$shown" | sed 's/^/    /'; echo; } >>"$GITHUB_STEP_SUMMARY"
        exit $status
