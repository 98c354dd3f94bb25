"""Made-up keys, put together here so that no scanner takes this file for a leak."""

from base64 import b64encode

BODY = "Zq7Lm2Xc9Vb4Nn8Kd3Wp6Rt1Yh5Gf0Js"
OPENAI = f"sk-proj-{BODY}_{BODY}"
HEX = BODY[:16].encode().hex()
JWT = ".".join(b64encode(part).decode() for part in (b'{"alg":"HS256"}', b'{"sub":"ann-1"}'))
JWT += f".{BODY}"
PASSWORD = 'tr0ub4dor "é&/\\ horse'

_PEM = "-----{} RSA PRIVATE KEY-----"

# The rule's name, the text before the masked part, that part, and the text after it.
SHAPES = [
    ("openai", "", OPENAI, ""),
    ("openai", "", f"sk-{BODY}", ""),
    ("anthropic", "", f"sk-ant-api03-{BODY}-{BODY}", ""),
    ("github", "", f"ghp_{BODY}abcd", ""),
    ("github", "", f"github_pat_{BODY[:22]}_{BODY}", ""),
    ("aws", "", "AKIA" + BODY[:16].upper(), ""),
    ("aws", "aws_secret_access_key = ", f"{BODY}/abc+efg", ""),
    ("aws", "AWS_SECRET_ACCESS_KEY=", f"{BODY}/abc+efg", ""),
    ("aws", '"SecretAccessKey": "', f"{BODY}/abc+efg", '"'),
    ("slack", "", f"xoxb-1234567890-{BODY}", ""),
    ("slack", "", f"xapp-1-{BODY}", ""),
    ("slack", "https://hooks.slack.com/services/", f"T0123/B0456/{BODY}", ""),
    ("stripe", "", f"sk_live_{BODY}", ""),
    ("stripe", "", f"rk_test_{BODY}", ""),
    ("stripe", "", f"whsec_{BODY}", ""),
    ("private-key", "", "\n".join([_PEM.format("BEGIN"), *[BODY * 2] * 5, _PEM.format("END")]), ""),
    ("url-password", "postgres://ann:", "p@ss:w0rd#1", "@db.example/app"),
    ("url-password", "redis://:", BODY, "@db.example"),
    ("jwt", "", JWT, ""),
    ("google", "", f"AIzaSy{BODY}a", ""),
    ("google", "", f"ya29.a0{BODY}", ""),
    ("google", "", f"GOCSPX-{BODY}", ""),
    ("huggingface", "", f"hf_{BODY}ab", ""),
    ("gitlab", "", f"glpat-{BODY[:20]}", ""),
    ("groq", "", f"gsk_{BODY}{BODY[:20]}", ""),
    ("xai", "", f"xai-{BODY}{BODY}", ""),
    ("perplexity", "", f"pplx-{BODY}{BODY[:16]}", ""),
    ("replicate", "", f"r8_{BODY}abcde", ""),
    ("langsmith", "", f"lsv2_pt_{HEX}_{HEX[:10]}", ""),
    ("npm", "", f"npm_{BODY}abcd", ""),
    ("pypi", "", f"pypi-AgE{BODY}{BODY}", ""),
    ("docker", "", f"dckr_pat_{BODY[:27]}", ""),
    ("digitalocean", "", f"dop_v1_{HEX}{HEX}", ""),
    ("linear", "", f"lin_api_{BODY}abcdefgh", ""),
    ("notion", "", f"ntn_{BODY}{BODY[:14]}", ""),
    ("sendgrid", "", f"SG.{BODY[:22]}.{BODY}{BODY[:11]}", ""),
    ("shopify", "", f"shpat_{HEX}", ""),
    ("authorization", "Authorization: Bearer ", HEX, ""),
    ("authorization", "{'authorization': 'token ", "a1b2c3d4", "'}"),
    ("authorization", '"Proxy-Authorization": "', BODY, '"'),
    ("authorization", "(b'x-api-key', b'", HEX, "')"),
    ("authorization", "Bearer ", f"{BODY}/+==", ""),
    ("authorization", "Basic ", b64encode(b"ann:open sesame").decode(), ""),
    ("query-key", "https://api.example/v1?api_key=", HEX, "&page=2"),
    ("query-key", "/v1?q=1&amp;access_token=", BODY, ""),
    ("query-key", "/maps?key=", BODY, ""),
    ("query-key", "jdbc:postgresql://db/app?user=ann&password=", "tr0ub4dor", ""),
    ("query-key", "/in?next=https%3A%2F%2Fx%2F%3Fapi_key%3D", HEX, "%26page%3D2"),
    ("query-key", "/in?next=%2Fx%3fq%3d1%26token%3d", BODY, "&lang=en"),
    ("query-key", "/in?a=%2F%3Fb%3D%252F%253Fpassword%253D", "tr0ub%252F4dor", "%26c%3D1"),
    ("url-password", "/in?db=postgres%3A%2F%2Fann%3A", "tr0ub%25404dor", "%40db%2Fapp"),
    ("url-password", "/in?db=redis%3A//%3A", BODY, "%40db"),
    ("connection-string", "host=db user=app password=", "s3;cret", ""),
    ("connection-string", "password='", "open sesame", "' dbname=app"),
    ("connection-string", "Server=db;User Id=ann;Password=", "tr0ub4dor&3", ";"),
    ("connection-string", "PWD=", "{a;b c}", ";Server=db"),
    ("connection-string", "AccountName=ann;AccountKey=", f"{BODY}/+==", ";"),
]
