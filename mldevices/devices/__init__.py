"""Where: device values, detection, selection and configuration."""
