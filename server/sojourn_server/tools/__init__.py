"""What an agent can call on the server: Python functions, MCP servers and skills."""

from sojourn_server.tools.functions import FunctionFailed, FunctionTimedOut, UserFunction
from sojourn_server.tools.results import Image
from sojourn_server.tools.skill_file import Skill
from sojourn_server.tools.skills import Skills
from sojourn_server.tools.tool import Tool
from sojourn_server.tools.toolbox import Toolbox

__all__ = [
    "FunctionFailed",
    "FunctionTimedOut",
    "Image",
    "Skill",
    "Skills",
    "Tool",
    "Toolbox",
    "UserFunction",
]
