# Passes a sanitizer's output on, and fails unless the run ended with no findings.
# Races within cuBLAS's own kernels are counted and left out.

/^=========.* access at nvjet_/ { foreign += /Race reported/; next }
/^========= *$/ { next }
/^========= (ERROR|RACECHECK) SUMMARY/ { ended = 1; next }
/^=========/ && !/COMPUTE-SANITIZER/ { lines++ }
{ print; fflush() }

END {
  verdict = lines ? "FAILED" : ended ? "clean" : "did not finish"
  print tool ": " verdict (foreign ? ", apart from " foreign " reports within cuBLAS" : "")
  exit verdict != "clean"
}
