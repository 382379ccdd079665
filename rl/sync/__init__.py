"""The weight-sync service, and the table between Megatron's keys and serving (Hugging Face) names."""
