from upweight.evaluation.measures import require_metrics as require_metrics
