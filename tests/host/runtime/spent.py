from decimal import Decimal

COLUMNS = {
    "flow": "flow",
    "tool": "tool",
    "model": "model",
    "label:customer": "labels['customer']",
    "run": "run_id",
}


def figures(spending):
    return {
        g.key: (g.calls, g.tokens, g.usd, g.estimated_calls, g.estimated_usd)
        for g in spending.groups
    }


async def spent(runtime, by="flow", **filters):
    """The calls, tokens and dollars of each group, once the view has given the same."""
    spending = await runtime.spending(by=by, **filters)
    conditions = [f"mode = '{filters['mode']}'" if "mode" in filters else "executed"]
    conditions += [f"labels['{k}'] = '{v}'" for k, v in filters.get("labels", {}).items()]
    for name, test in (("since", "sent_at >="), ("until", "sent_at <"), ("flow", "flow =")):
        if name in filters:
            conditions.append(f"{test} '{filters[name]}'")
    if "within" in filters:
        grouping, key = filters["within"]
        conditions.append(COLUMNS[grouping] + (" IS NULL" if key is None else f" = '{key}'"))
    query = f"""
        SELECT {COLUMNS[by]}, count(*), sum(tokens), sum(usd), count(*) FILTER (estimated),
            coalesce(sum(usd) FILTER (estimated), 0)
        FROM charges WHERE {" AND ".join(conditions)} GROUP BY 1
    """
    rows = (await runtime.sql(query, tenant=filters.get("tenant"))).rows
    assert figures(spending) == {row[0]: tuple(row[1:]) for row in rows}
    assert spending.group_count == len(rows)
    assert spending.total.usd == sum((group.usd for group in spending.groups), Decimal(0))
    return {group.key: (group.calls, group.tokens, str(group.usd)) for group in spending.groups}
