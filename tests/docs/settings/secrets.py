import affidavit as af
from tests.docs.running import around

flow = af.Flow("release")
token = "a-token-for-this-page"


@around('af.Secret("DEPLOY_TOKEN")')
async def _(page, block):
    await block()
    await af.plan(flow, {"service": "shop"})
