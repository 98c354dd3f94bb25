from docs.running import around

import affidavit as af

flow = af.Flow("release")
token = "a-token-for-this-page"


@around('af.Secret("DEPLOY_TOKEN")')
async def _(page, block):
    await block()
    await af.plan(flow, {"service": "shop"})
