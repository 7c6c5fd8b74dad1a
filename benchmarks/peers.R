# The R peers of interface.py. Each line of input is answered by one line of two numbers.
#   "load PACKAGE" loads it, and answers NaN if it is missing.
#   "NAME FILE SHAPE..." calls NAME on the float64 arrays in FILE, whose shapes are like 100x5, and
#   answers with its best seconds and its log-likelihood.

# The weights of the columns of a log-likelihood matrix. A row's largest entry is taken out first,
# since precise units would otherwise underflow.
weigh <- function(logs) {
  peak <- logs[cbind(seq_len(nrow(logs)), max.col(logs, "first"))]
  likelihood <- exp(logs - peak)
  fit <- mixsqp(likelihood, control = list(tol.svd = 0, verbose = FALSE))
  sum(peak + log(likelihood %*% fit$x))
}
on_grid <- function(x, grid, density) weigh(vapply(grid, density, numeric(length(x))))

mixsqp_normal <- function(x, se, grid) on_grid(x, grid, \(t) -((x - t) / se)^2 / 2) -
  sum(log(se * sqrt(2 * pi)))
mixsqp_student <- function(x, se, df, grid) {
  on_grid(x, grid, \(t) -(df + 1) / 2 * log1p(((x - t) / se)^2 / df)) +
    sum(dt(0, df, log = TRUE) - log(se))
}
mixsqp_laplace <- function(x, scale, grid) on_grid(x, grid, \(t) -abs(x - t) / scale) -
  sum(log(2 * scale))
mixsqp_poisson <- function(k, exposure, grid) {
  on_grid(k, grid, \(t) dpois(k, t * exposure, log = TRUE))
}
mixsqp_binomial <- function(k, n, grid) on_grid(k, grid, \(t) dbinom(k, n, t, log = TRUE))
mixsqp_variance <- function(s2, df, grid) {
  on_grid(s2, grid, \(t) -df / 2 * (s2 / t + log(t))) +
    sum(df / 2 * log(df * s2 / 2) - log(s2) - lgamma(df / 2))
}
mixsqp_bumps <- function(x, se, locs, scales) {
  on_grid(x, seq_along(locs), \(j) dnorm(x, locs[j], sqrt(se^2 + scales[j]^2), log = TRUE))
}
mixsqp_plane <- function(x, cov, atoms) {
  determinant <- cov[, 1, 1] * cov[, 2, 2] - cov[, 1, 2]^2
  u <- outer(x[, 1], atoms[, 1], "-")
  v <- outer(x[, 2], atoms[, 2], "-")
  squares <- (cov[, 2, 2] * u * u - 2 * cov[, 1, 2] * u * v + cov[, 1, 1] * v * v) / determinant
  weigh(-squares / 2) - sum(log(2 * pi * sqrt(determinant)))
}

# A normal prior with a linear centre and log variance, then the NPMLE of the standardised data.
mixsqp_standardised <- function(x, se, z, grid) {
  design <- qr.Q(qr(cbind(1, z))) * sqrt(length(x))
  prior <- function(p) {
    linear <- design %*% matrix(p, ncol = 2)
    list(residual = x - linear[, 1], variance = exp(linear[, 2]))
  }
  loss <- function(p) with(prior(p), mean(log(variance + se^2) + residual^2 / (variance + se^2)))
  gradient <- function(p) {
    with(prior(p), {
      score <- residual / (variance + se^2)
      slopes <- cbind(-2 * score, variance * (1 / (variance + se^2) - score^2))
      c(crossprod(design, slopes)) / length(x)
    })
  }
  trend <- crossprod(design, x) / length(x)
  spread <- log(max(mean((x - design %*% trend)^2 - se^2), 0.01 * mean(se^2)))
  found <- optim(c(trend, spread * colMeans(design)), loss, gradient, method = "L-BFGS-B")
  with(prior(found$par), {
    mixsqp_normal(residual / sqrt(variance), se / sqrt(variance), grid) - sum(log(variance)) / 2
  })
}

shrink <- function(kind) function(x, se, scales) {
  outputs <- c("fitted_g", "loglik")
  ash(x, se, mixcompdist = kind, mixsd = scales, nullweight = 1, outputlevel = outputs)$loglik
}
ashr_normal <- shrink("normal")
ashr_uniform <- shrink("halfuniform")

deconvolve_binomial <- function(k, n, grid) {
  fit <- deconv(grid, cbind(n, k), family = "Binomial")
  sum(log(fit$P %*% fit$stats[, "g"]))
}

meta_analyse <- function(method) function(x, se, z = NULL) {
  fit <- if (is.null(z)) rma(x, sei = se, method = method) else
    rma(x, sei = se, mods = z, method = method)
  sum(dnorm(x, fit$X %*% fit$beta, sqrt(fit$tau2 + se^2), log = TRUE))
}
metafor_ml <- meta_analyse("ML")
metafor_reml <- meta_analyse("REML")

vgam_gamma <- function(k, exposure, z = NULL) {
  model <- if (is.null(z)) k ~ 1 else k ~ z
  logLik(vglm(model, negbinomial, offset = cbind(log(exposure), 0)))
}
vgam_beta <- function(k, n) logLik(vglm(cbind(k, n - k) ~ 1, betabinomialff))

read_arrays <- function(path, shapes) {
  source <- file(path, "rb")
  on.exit(close(source))
  lapply(strsplit(shapes, "x"), function(shape) {
    shape <- as.integer(shape)
    values <- readBin(source, "double", prod(shape))
    if (length(shape) > 1) array(values, shape) else values
  })
}

answer <- function(words) {
  if (words[1] == "load") {
    library(words[2], character.only = TRUE)
    return(c(0, 0))
  }
  arrays <- read_arrays(words[2], words[-(1:2)])
  times <- c()
  while (sum(times) < 0.3 && length(times) < 20) {
    start <- Sys.time()
    value <- do.call(words[1], arrays)
    times <- c(times, as.double(Sys.time() - start, units = "secs"))
  }
  c(min(times), value)
}

input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  capture.output(reply <- tryCatch(answer(strsplit(line, "\t")[[1]]), error = \(e) c(NaN, NaN)))
  cat(sprintf("%.17g", ifelse(is.na(reply), NaN, reply)), "\n")
  flush(stdout())
}
