# Rscript mixsqp.R FILE N M, where FILE holds x, se and the grid as float64.
# Prints seconds (matrix plus solve) and log-likelihood, for tol.svd = 0 and for the default.
arguments <- commandArgs(trailingOnly = TRUE)
n <- as.integer(arguments[2])
m <- as.integer(arguments[3])
values <- readBin(arguments[1], "double", 2 * n + m)
x <- values[1:n]
se <- values[n + 1:n]
grid <- values[2 * n + 1:m]

library(mixsqp)
building <- system.time(likelihood <- dnorm(outer(x, grid, "-") / se) / se)[["elapsed"]]
for (control in list(list(tol.svd = 0, verbose = FALSE), list(verbose = FALSE))) {
  solving <- system.time(fit <- mixsqp(likelihood, control = control))[["elapsed"]]
  cat(sprintf("%.6f %.6f\n", building + solving, sum(log(likelihood %*% fit$x))))
}
