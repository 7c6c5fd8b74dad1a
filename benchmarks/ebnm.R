# Rscript ebnm.R FAMILY FILE prints ebnm's best seconds and its log-likelihood, for a fit with
# posterior means and sds. FILE holds the float64 estimates, then their standard errors.
arguments <- commandArgs(trailingOnly = TRUE)
columns <- matrix(readBin(arguments[2], "double", file.size(arguments[2]) / 8), ncol = 2)
suppressMessages(library(ebnm))

times <- c()
while (length(times) < 2 || (length(times) < 10 && sum(times) < 2)) {
  start <- Sys.time()
  fit <- suppressWarnings(ebnm(columns[, 1], columns[, 2], prior_family = arguments[1]))
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}
cat(min(times), format(as.numeric(fit$log_likelihood), digits = 15), "\n")
