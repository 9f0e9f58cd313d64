# One R peer's run of one job. Prints its least CPU seconds of up to three runs, and its result.
arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
path <- arguments[3]
suppressMessages(library(peer, character.only = TRUE))
if (peer != "dagitty") data <- read.csv(path, stringsAsFactors = TRUE, na.strings = "")
set.seed(0)

jobs <- list(
  MatchIt = function() {
    model <- reformulate(setdiff(names(data), c("t", "y")), "t")
    matched <- data[matchit(model, data)$weights > 0, ]
    mean(matched$y[matched$t == 1]) - mean(matched$y[matched$t == 0])
  },
  dagitty = function() {
    text <- paste(readLines(path, warn = FALSE), collapse = "\n")
    length(adjustmentSets(dagitty(text), max.results = 1)[[1]])
  },
  riskRegression = function() {
    fit <- ate(
      event = coxph(Surv(years, status == 1) ~ t + x + z + g, data, x = TRUE),
      treatment = glm(t ~ x + z + g, binomial, data),
      censor = coxph(Surv(years, status == 0) ~ t + x + z + g, data, x = TRUE),
      data = data, times = 3, estimator = "AIPTW", verbose = FALSE
    )
    fit$diffRisk$estimate[1]
  },
  mice = function() {
    mice(data, m = 20, printFlag = FALSE)
    NA
  },
  mediation = function() {
    mediate(lm(m ~ t + x + w, data), lm(y ~ t * m + x + w, data), treat = "t", mediator = "m")$d1
  },
  lmtp = function() {
    lmtp_sdr(
      data, paste0("a", 1:5), "y", baseline = "x", time_vary = as.list(paste0("l", 1:5)),
      shift = static_binary_on, mtp = FALSE, outcome_type = "continuous"
    )
    NA
  },
  grf = function() {
    columns <- as.matrix(data[setdiff(names(data), c("t", "y"))])
    forest <- causal_forest(columns, data$y, data$t, num.threads = 1)
    predict(forest, estimate.variance = TRUE, num.threads = 1)
    average_treatment_effect(forest)[["estimate"]]
  }
)
if (peer == "riskRegression") {
  library(survival)
  data$t <- factor(data$t)
}

times <- c()
while (length(times) < 3 && sum(times) < 6) {
  times <- c(times, sum(system.time(value <- jobs[[peer]]())[1:2]))
}
cat(sprintf("[%f, %s]\n", min(times), if (is.na(value)) "null" else format(value, digits = 10)))
