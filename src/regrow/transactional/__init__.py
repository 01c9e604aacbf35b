"""For building an integration that commits together with an application's own database.

`regrow.sqlalchemy` is built on it. An integration supplies the SQL, and this supplies the rules.
"""

from regrow.transactional.relay import Relay
from regrow.transactional.steps import StepReceipt
from regrow.transactional.tables import Command, Tables

__all__ = ["Command", "Relay", "StepReceipt", "Tables"]
