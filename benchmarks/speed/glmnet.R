# Times cv.glmnet on the files that peers.py wrote into the working folder.
suppressPackageStartupMessages(library(glmnet))
x <- as(Matrix::readMM("x.mtx"), "CsparseMatrix")
rows <- read.table("rows.txt", col.names = c("y", "fold"))
penalties <- scan("penalties.txt", quiet = TRUE)

# glmnet averages the loss over the rows of a fit, and we sum it. This gives the folds our penalties.
trained <- nrow(x) * 0.9
seconds <- c()
for (run in seq_len(as.integer(commandArgs(TRUE)[1]))) {
  cost <- system.time(
    fit <- cv.glmnet(x, rows$y, family = "binomial", lambda = penalties / trained,
                     foldid = rows$fold, standardize = FALSE, type.measure = "deviance")
  )
  seconds <- c(seconds, cost[["user.self"]] + cost[["sys.self"]])
}
writeLines(sprintf("%.17g", as.vector(coef(fit, s = "lambda.min"))), "coefficients.txt")
cat(format(packageVersion("glmnet")), median(seconds),
    sprintf("%.17g", c(min(fit$cvm), fit$lambda.min) * nrow(x)), "\n")
