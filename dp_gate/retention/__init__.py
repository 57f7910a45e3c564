"""Which cohort each record belongs to, evidence that cohorts have expired, resets, erasure."""
