"""`lockstep export`: a run's adapter for PEFT or for stock SGLang, or merged into its base."""
