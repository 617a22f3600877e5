from sqlalchemy.orm import Session

from taskq_sa import Client, actor, current_job


@actor
def welcome(email: str) -> str:
    current_job().client.enqueue(check_in.job(email), delay="3d")
    return f"Welcome, {email}"


@actor
async def check_in(email: str) -> None: ...


def sign_up(client: Client, email: str, session: Session | None = None) -> None:
    client.enqueue(welcome.job(email), tx=session)
