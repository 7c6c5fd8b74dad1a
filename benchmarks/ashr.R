# Rscript ashr.R FILE N KIND, where FILE holds x, se and the positive scales as float64.
# Prints seconds (fit, means, sds and lfsr) and the log-likelihood, without a penalty.
arguments <- commandArgs(trailingOnly = TRUE)
n <- as.integer(arguments[2])
values <- readBin(arguments[1], "double", file.size(arguments[1]) / 8)
library(ashr)
seconds <- system.time(fit <- ash(
  values[1:n], values[n + 1:n],
  mixcompdist = arguments[3], mixsd = values[-(1:(2 * n))], nullweight = 1,
  outputlevel = c("fitted_g", "loglik", "PosteriorMean", "PosteriorSD", "lfsr")
))[["elapsed"]]
cat(sprintf("%.6f %.6f\n", seconds, fit$loglik))
