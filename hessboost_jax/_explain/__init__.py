"""What a model has learnt: SHAP values, partial dependence, tables and plots."""
