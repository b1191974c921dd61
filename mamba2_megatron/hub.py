"""Which names of data sets and models may be sent to the Hugging Face hub."""

import re

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # OWNER/NAME
