"""The application shows the root of each release."""

import re

import httpx

from tests.review.test_page import reviewing


def test_every_link_opens(folder):
    with (
        reviewing("--root", "root", command="ui") as (url, _),
        httpx.Client(base_url=url, trust_env=False, follow_redirects=True, timeout=60) as client,
    ):
        found, visited = {url}, set()
        while found - visited:
            visited.add(address := min(found - visited))
            reply = client.get(address)
            assert reply.status_code == 200, address
            if reply.headers["content-type"].startswith("text/html"):
                links = re.findall(r'(?:href|src)="((?!data:)[^"?]+)"', reply.text)
                found |= {str(reply.url.join(link)) for link in links}
        assert any(address.endswith("model-card.html") for address in visited)
        (item, *_) = client.post("/view", json={"filters": {}}).json()["items"]
        for kind in ("small", "large", "heat"):
            assert client.get(f"/picture/{kind}/{item['id']}").status_code == 200
