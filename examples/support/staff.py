"""Who may use the console. A real service would ask its own sign-in here."""

import os
import secrets

from fastapi import HTTPException, Request
from fastapi.security import HTTPBasic

import affidavit as af

_basic = HTTPBasic(realm="Support")


async def signed_in(request: Request) -> af.Operator:
    given = await _basic(request)  # With no password, this has the browser ask for one.
    login = f"{given.username}:{given.password}".encode()
    for variable, can_answer in ("SUPPORT_APPROVERS", True), ("SUPPORT_READERS", False):
        for known in os.environ.get(variable, "").split():
            if secrets.compare_digest(login, known.encode()):
                return af.Operator(given.username, tenant="default", can_answer=can_answer)
    raise HTTPException(401, headers={"WWW-Authenticate": 'Basic realm="Support"'})
