# Writes synthetic data, completed by mice, and mice's joint tests of them. Run it in this directory.
suppressMessages({library(mice); library(survival)})
set.seed(1)
n <- 80
data <- data.frame(x = round(rnorm(n), 2), stage = factor(sample(1:4, n, TRUE)))
data$y <- round(data$x + 0.3 * as.integer(data$stage) + rnorm(n), 2)
data$time <- rank(rexp(n, exp(0.4 * data$x + 0.2 * as.integer(data$stage))))
data$event <- rbinom(n, 1, 0.7)
data$x[sample(n, 20)] <- NA
data$stage[sample(n, 20)] <- NA
imputed <- mice(data, m = 5, printFlag = FALSE)
write.csv(complete(imputed, "long"), "mice_joint_tests.csv", row.names = FALSE, quote = FALSE)
get_row <- function(test) as.numeric(test$result[1, 1:4])
compare <- function(full, reduced) list(
  D1 = get_row(D1(full, reduced)),
  D1_large_sample = get_row(D1(full, reduced, dfcom = 1e12)),
  D1_20_df = get_row(D1(full, reduced, dfcom = 20)),
  D2 = get_row(D2(full, reduced))
)
linear <- with(imputed, lm(y ~ x + stage))
precise <- glm.control(epsilon = 1e-14)
expected <- list(
  versions = sapply(c("base", "mice", "mitml", "survival"), function(p) format(packageVersion(p)), simplify = FALSE),
  linear = compare(linear, with(imputed, lm(y ~ x))),
  two_terms = compare(linear, with(imputed, lm(y ~ 1))),
  interaction = compare(with(imputed, lm(y ~ x * stage)), linear),
  logistic = compare(with(imputed, glm(event ~ x + stage, binomial, control = precise)),
                     with(imputed, glm(event ~ x, binomial, control = precise))),
  cox = compare(with(imputed, coxph(Surv(time, event) ~ x + stage)), with(imputed, coxph(Surv(time, event) ~ x)))
)
jsonlite::write_json(expected, "mice_joint_tests.json", digits = NA, auto_unbox = TRUE, pretty = TRUE)
