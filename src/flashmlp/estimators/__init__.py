"""`Network` and the four estimators: thin, and the one home of defaults."""

from flashmlp.concurrency import import_executor_modules

import_executor_modules()
