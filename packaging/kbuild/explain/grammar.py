"""The shapes of lines that tools print, whatever the cause: errors, summaries, successes and noise.

RE2 searches whole blocks for these, so they keep to its syntax; a leading ^ means the start of a line's
own text.
"""

_ERROR = r"(?:[eE]rrors?|ERROR|错误|錯誤|エラー|오류|ошибка|Fehler|[eE]rreur|[eE]rrore|erro)"
_COLON = r" ?(?::|：)"

# A compiler's own diagnostic, which is as good a cause as any that the catalogue knows.
DIAGNOSTIC = (
    rf"[\d)]: ?(?:fatal |catastrophic |internal compiler |schwerwiegender |致命|фатальная )?{_ERROR}"
    rf"(?: fatale| [A-Z#]+\d+(?:-D)?)?{_COLON}"
    r"|(?:nvcc|ptxas|nvlink|fatbinary) +(?:fatal|error) *:"
    r"|(?:cc1plus|cc1|[cg]\+\+|gcc|clang|clang\+\+|<command-line>): (?:fatal )?error:"
)
# Exceptions, and the errors of linkers, shells and build systems.
FAILURE = (
    r"[A-Za-z](?:Error|Exception)(?:: |:$|$)|^Exception: "
    r"|^KeyboardInterrupt|^error(?:\[\w+\])?: |^CMake Error"
    r"|undefined reference to|multiple definition of|ld(?:\.\w+)?: (?:error: |cannot |unrecognized )"
    r"|undefined symbol|cannot open shared object|: (?:command )?not found$|: Permission denied$"
    r"|Segmentation fault|Illegal instruction|^Aborted|terminate called|ninja: error:|No rule to make target"
)
# Anything else that calls itself an error.
COMPLAINT = rf"^(?:{_ERROR}|FATAL|fatal|Fatal Python error){_COLON}|: (?:fatal )?{_ERROR}: |^ERROR "

# Says that a command failed, but not why.
SUMMARY = (
    r"ninja: build stopped|Error compiling objects for extension|Error building extension|^FAILED: "
    r"|returned non-zero exit status|ld returned \d+ exit status"
    r"|linker command failed|make(?:\[\d+\])?: \*\*\*"
    r"|command .* failed with exit (?:code|status)|Configuring incomplete, errors occurred|CMake \w+ failed"
    r"|ChildFailedError|exited with status \d"
)
# The same from whatever ran the whole build, after which no later success can take the failure back.
VERDICT = (
    r"subprocess-exited-with-error|metadata-generation-failed|legacy-install-failure|failed-wheel-build"
    r"|Failed building (?:wheel|editable) for|Failed to (?:download and )?build|Could not build wheels for"
    r"|did not run successfully|Command errored out|finished with status .error|Backend subprocess exited"
    r"|Process completed with exit code [1-9]|failed to solve|did not complete successfully|Job failed"
    r"|returned a non-zero code|The build backend returned an error|Call to .* failed|TESTS FAILED"
    r"|^=+ .*\d+ (?:failed|errors?)[ ,].*=$"
)
# A new command begins, so an earlier one that failed stays failed.
START = (
    r"^Collecting |^Processing |^Obtaining |^Requirement already |^Resolved \d+ package|^\$ |^##\[group\]Run "
)
# A command succeeded, so the errors that it printed were tolerated.
SUCCESS = (
    r"Successfully (?:built|installed) |Finished processing dependencies"
    r"|^Installed \d+ packages? in|^Built \S+"
    r"|^adding .*dist-info/RECORD|Build files have been written to|^TEST END: |^=+ \d+ passed.*=$"
)
# So did everything before it.
TRIUMPH = r"Successfully tagged |^naming to \S+ .*done|^writing image sha256|Job succeeded"

# Alarming, and printed by builds that succeed.
HARMLESS = (
    r"not a git repository|fatal: No names found|fatal: [nN]o tag"
    r"|pip.s dependency resolver does not currently"
    r"|Error checking compiler version|No CUDA runtime is found|Failed to initialize NumPy: No module"
    r"|Ignored the following|Precompiled wheel not found"
    r"|Error \d+ \(ignored\)|(?:listing git files|lsb_release)"
    r"|Unable to register cu\w+ factory|^-- |XFAIL|PASSED|SKIPPED|^Exception ignored"
)
# An attempt that the script expected to fail, such as fetching a ready-made wheel.
HANDLED = r"(?:HTTP|URL)Error: "
# Source text and commands, which tools quote and which hold the wording of errors that did not happen.
QUOTED = (
    r"^(?:❱ *)?\d* *(?:\||│)|^-+> "
    r"|^(?:\d+ +)?(?:raise|except|assert|class|def|if|elif|print|echo|grep|return|RUN|warnings\.warn)\b"
    r"|^(?://|/\*|# |\++ |\$ |f?[\"'][^\"']*[\"'][,)]+$|#\s*error|\[\d+/\d+\] (?:RUN|\S*(?:\+\+|cc) ))"
    r"|^(?:TORCH_CHECK|AT_ERROR|throw|static_assert|printf|fprintf|std::cerr)\b"
)
WARNING = r"[wW]arning|WARN|\bnote:|remark|警告|Warnung|avertissement|предупреждение"
ERROR_WORD = rf"{_ERROR}(?: [A-Z]+\d+)?{_COLON}|ERROR|fatal"
# Begins something new, rather than continuing a wrapped message.
NEW_MESSAGE = (
    rf"{DIAGNOSTIC}|^[\w.]+(?:Error|Exception):"
    r"|^(?:error|ERROR|WARNING|warning|note|hint)\b|\d\)?: (?:warning|note)"
    r"|^\d* *\||^\[ *\d+[/%]|^\[end of|^File \"|^Traceback|^FAILED|^ninja:|^In file|^compilation term|^\$ "
    r"|^During handling|^The above exception|^\d+ errors? |^Successfully"
    r"|^Call Stack|^Killed$|^#\s*(?:include|error)"
)
