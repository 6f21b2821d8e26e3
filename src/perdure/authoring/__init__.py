"""What users write workflows with: decorators, contexts and the registry."""
