//! Validation: the model in evaluation mode, the metrics of each validation set, and the score.

mod evaluator;
mod measurements;
mod score_history;
mod validator;

pub use evaluator::Evaluator;
pub use measurements::Measurements;
pub use score_history::ScoreHistory;
pub use validator::{BestMetricError, OversizedValidation, Validation, Validator};
