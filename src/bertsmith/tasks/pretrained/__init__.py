"""What a pre-trained model can answer as it is."""
