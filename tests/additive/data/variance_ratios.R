# Fits the synthetic cases of benchmarks/calibration/variance_ratios.py, which runs this script with
# --write-fixture and supplies the data frames `cases`, `edges` and `settings`. Predictors are returned on
# epiknot's link scales. A case is left out if no peer has its family, or if the peer fails or does not converge.
library(mgcv)

area_count <- max(edges) + 1
penalty <- matrix(0, area_count, area_count, dimnames = rep(list(seq_len(area_count) - 1), 2))
penalty[rbind(as.matrix(edges), as.matrix(edges)[, 2:1]) + 1] <- -1
diag(penalty) <- -rowSums(penalty)
smooths <- c(
  re = "s(area, bs = 're')",
  mrf = "s(area, bs = 'mrf', xt = list(penalty = penalty))",
  s = "s(t, bs = 'ps', k = 20)"
)

fit_gam <- function(formula, data, family) {
  fit <- gam(formula, family = family, data = data, method = "REML")
  stopifnot(fit$outer.info$conv == "full convergence")
  fit
}

# A family with a predictor for its scale. `convert` maps the matrix of predictors to epiknot's.
fit_location_scale <- function(data, family, convert) {
  smooth <- smooths[[data$term[1]]]
  texts <- if (data$part[1] == "mu") c(paste("y ~ x + z +", smooth), "~ 1") else c("y ~ x + z", paste("~", smooth))
  eta <- predict(fit_gam(lapply(texts, as.formula, env = globalenv()), data, family))
  c(list(peer = "mgcv"), convert(eta[, 1], eta[, 2]))
}

fit_location <- function(data, family, get_sigma = function(fit) NULL, response = "y") {
  formula <- as.formula(paste(response, "~ x + z +", smooths[[data$term[1]]]), env = globalenv())
  fit <- fit_gam(formula, data, family)
  list(peer = "mgcv", mu = predict(fit), sigma = get_sigma(fit))
}

fit_peer <- function(data) {
  family <- data$family[1]
  in_mu <- data$part[1] == "mu"
  is_mixed <- in_mu && data$term[1] == "re"
  data$area <- factor(data$area)
  data$failures <- settings$trials[1] - data$y
  if (family %in% c("lognormal", "weibull")) data$y <- log(data$y)
  if (family %in% c("gumbel_min", "weibull")) data$y <- -data$y
  get_log_scale <- function(fit) log(fit$reml.scale) / 2

  if (family %in% c("normal", "lognormal")) {
    if (is_mixed) {
      fit <- nlme::lme(y ~ x + z, data, ~ 1 | area)
      list(peer = "nlme", mu = fitted(fit), sigma = log(fit$sigma))
    } else if (in_mu) {
      fit_location(data, gaussian(), get_log_scale)
    } else {
      fit_location_scale(data, gaulss(b = 0), function(mu, sigma) list(mu = mu, sigma = sigma))
    }
  } else if (family %in% c("gumbel_max", "gumbel_min", "weibull")) {
    fit_location_scale(data, gumbls(link = list("identity", "identity")), function(mu, sigma) {
      list(mu = if (family == "gumbel_max") mu else -mu, sigma = if (family == "weibull") -sigma else sigma)
    })
  } else if (family == "gamma" && !in_mu) {
    fit_location_scale(data, gammals(link = list("identity", "identity")), function(mu, dispersion) {
      list(mu = mu, sigma = dispersion / 2)
    })
  } else if (family %in% c("binomial", "poisson")) {
    response <- if (family == "binomial") "cbind(y, failures)" else "y"
    if (is_mixed) {
      fit <- lme4::glmer(as.formula(paste(response, "~ x + z + (1 | area)")), data, family)
      list(peer = "lme4", mu = predict(fit))
    } else {
      fit_location(data, family, response = response)
    }
  } else if (in_mu) {
    switch(family,
      gamma = fit_location(data, Gamma("log"), get_log_scale),
      inverse_gaussian = fit_location(data, inverse.gaussian("log"), get_log_scale),
      student_t = fit_location(data, scat(min.df = 1), function(fit) log(fit$family$getTheta(TRUE)[2])),
      beta = fit_location(data, betar(), function(fit) qlogis((1 + fit$family$getTheta(TRUE))^-0.5)),
      negative_binomial = fit_location(data, nb(), function(fit) -log(fit$family$getTheta(TRUE)))
    )
  }
}

summarise_case <- function(data) {
  fit <- tryCatch(fit_peer(data), error = function(error) NULL)
  lapply(Filter(Negate(is.null), fit), function(values) {
    if (is.character(values)) values else signif(as.vector(if (length(values) > 1) values[settings$row] else values), 7)
  })
}

packages <- c("nlme", "lme4", "mgcv")
result <- list(
  versions = c(list(R = as.character(getRversion())), sapply(packages, function(name) as.character(packageVersion(name)), simplify = FALSE)),
  cases = Filter(length, lapply(split(cases, cases$case), summarise_case))
)
