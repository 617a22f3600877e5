from flask_sqlalchemy import SQLAlchemy

from taskq_sa.contrib.flask import TaskQ

db = SQLAlchemy()
taskq = TaskQ(db)
