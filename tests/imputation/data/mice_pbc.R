# Writes mice_pbc.csv: the pooled Cox model of pbc after mice's default imputation.
# Usage: Rscript mice_pbc.R PATH_OF_PBC_CSV > mice_pbc.csv     (mice 3.19, survival 3.8)
suppressMessages({library(mice); library(survival)})
data <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
data$id <- NULL
data$dead <- as.integer(data$status == 2)
data$hazard <- nelsonaalen(data, time, dead)
for (name in c("trt", "ascites", "hepato", "spiders")) data[[name]] <- factor(data[[name]])
predictors <- make.predictorMatrix(data)
predictors[, "time"] <- 0
imputed <- mice(data, m = 30, predictorMatrix = predictors, seed = 1, printFlag = FALSE)
fits <- with(imputed, coxph(
  Surv(time, dead) ~ age + edema + log(bili) + log(albumin) + log(protime) + log(copper) + log(ast) + stage
))
pooled <- pool(fits)$pooled
write.csv(with(pooled, data.frame(term, estimate, se = sqrt(t), mc_error = sqrt(b / m))), row.names = FALSE)
