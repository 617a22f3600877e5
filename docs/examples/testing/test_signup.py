from signup import sign_up, welcome


def test_signing_up_enqueues_a_welcome(taskq):
    sign_up(taskq.client, "a@example.com")
    taskq.assert_enqueued(welcome.job("a@example.com"))


def test_the_welcome(taskq):
    assert taskq.run(welcome.job("a@example.com")) == "Welcome, a@example.com"


def test_all_that_follows(taskq):
    sign_up(taskq.client, "a@example.com")
    assert [job.actor for job in taskq.drain()] == ["welcome", "check_in"]
