"""Trains on the Wisconsin breast cancer data that scikit-learn ships, and prints the held-out score."""

from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import hessboost_jax as hb

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=0, stratify=y)

model = hb.fit(X_train, y_train, hb.Config(objective="binary"), hb.Hyper(learning_rate=0.1), num_rounds=100)
print(f"Held-out AUC: {roc_auc_score(y_test, hb.predict(model, X_test)):.3f}")
