# Sums up the log of tests/run, and fails unless every suite ran tests and none failed.

function fail(what) {
    failures = failures "  " what "\n"
    failed++
}

# A failed test's output may quote another run's lines, so only a program's last result counts.
function close_program() {
    if (program == "") return
    if (!has_result) fail(suite " " program ": ended without a result")
    passed += program_passed
    failed += program_failed
    program = ""
}

function open_program(name, is_doc) {
    close_program()
    program = name
    doc = is_doc
    has_result = program_passed = program_failed = quoting = 0
}

/^=== suite / { suite = $3; passed_before = passed; failed_before = failed }

/^ +Running / {
    name = $NF
    gsub(/^.*\/|-[0-9a-f]+\)?$/, "", name)
    open_program(name, 0)
}

/^ +Doc-tests / { open_program($2 " doctests", 1) }

/^failures:$/ { quoting = !doc }

/^test .* \.\.\. FAILED$/ && !quoting { failures = failures "  " suite " " program ": " $2 "\n" }

/^test .* \.\.\. (ok|FAILED)$/ && suite == "long" && !quoting { delete skips["native " program ": " $2] }

/^test .* \.\.\. ignored/ && !quoting {
    name = reason = $0
    gsub(/^test |( - should panic)? \.\.\. ignored.*/, "", name)
    sub(/^.* \.\.\. ignored(, )?/, "", reason)
    name = suite " " program ": " name
    order[++ignored] = name
    skips[name] = reason == "" ? "no reason given" : reason
}

# Doctests that must not compile are run apart, with a result of their own.
/^test result: / {
    has_result = 1
    program_passed = (doc ? program_passed : 0) + $4
    program_failed = (doc ? program_failed : 0) + $6
}

/^=== status / {
    close_program()
    if (failed > failed_before) next
    if ($3 != 0) fail(suite ": exit status " $3)
    else if (passed == passed_before) fail(suite ": ran no test")
}

END {
    print ""
    for (i = 1; i <= ignored; i++) {
        if (!(order[i] in skips)) continue
        if (!skipped++) print "Skipped:"
        print "  " order[i] " (" skips[order[i]] ")"
    }
    if (failed) printf "Failed:\n%s", failures
    printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
    exit failed > 0
}
