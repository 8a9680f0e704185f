# Writes survey.csv (synthetic) and survey_expected.json. Run in this directory: Rscript survey.R
suppressPackageStartupMessages({library(survey); library(survival); library(jsonlite)})
set.seed(1)
size <- 1200
data <- data.frame(x = round(rnorm(size), 3), group = sample(c("a", "b", "c"), size, TRUE))
error <- rnorm(size)
data$y <- round(1 + 0.5 * data$x + 0.3 * (data$group == "b") + error, 3)
data$event <- as.integer(data$y > 1.5)
data$count <- rpois(size, exp(0.3 * data$y))
probability <- plogis(-1.5 + error + 0.5 * data$x)
data$w <- round(1 / probability, 3)
data$limit <- round(runif(size, 2, 15), 2)
data$time <- ifelse(exp(data$y) < data$limit, round(exp(data$y), 3), NA)
data <- data[runif(size) < probability, ]
write.csv(data, "survey.csv", row.names = FALSE, quote = FALSE, na = "")

design <- svydesign(~1, weights = ~w, data = data)
control <- glm.control(epsilon = 1e-13, maxit = 100)
fit_glm <- function(formula, family) {
  fit <- do.call(svyglm, list(formula, design, family = family, control = control))
  list(estimate = unname(coef(fit)), vcov = unname(vcov(fit)), aic = AIC(fit)[["AIC"]],
       deviance = deviance(fit), naive_vcov = unname(fit$naive.cov),
       group_chi2 = drop(regTermTest(fit, ~group, df = Inf)$chisq))
}
fit_survreg <- function(distribution) {
  fit <- survreg(Surv(ifelse(is.na(time), limit, time), !is.na(time)) ~ x + group, data, weights = w,
                 dist = distribution, robust = TRUE, control = survreg.control(rel.tolerance = 1e-13))
  list(estimate = unname(c(coef(fit), log(fit$scale))), vcov = unname(vcov(fit)))
}
expected <- list(
  versions = list(R = format(getRversion()), survey = format(packageVersion("survey")),
                  survival = format(packageVersion("survival"))),
  normal = fit_glm(y ~ x + group, gaussian()),
  binomial = fit_glm(event ~ x + group, quasibinomial()),
  poisson = fit_glm(count ~ x + group, quasipoisson()),
  weibull = fit_survreg("weibull"),
  lognormal = fit_survreg("lognormal")
)
write_json(expected, "survey_expected.json", auto_unbox = TRUE, digits = 12, pretty = TRUE)
