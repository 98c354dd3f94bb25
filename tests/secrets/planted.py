"""Made-up keys, put together here so that no scanner takes this file for a leak."""

BODY = "Zq7Lm2Xc9Vb4Nn8Kd3Wp6Rt1Yh5Gf0Js"
OPENAI = f"sk-proj-{BODY}_{BODY}"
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
]
