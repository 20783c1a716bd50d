"""A Django application that migrates its schema, works, and prints all that it sees.

Usage: python -m shop DATABASE_URL ISOLATION migrate|work, in a folder that takes its migrations.
"""

import sys
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction
from django.db.backends.postgresql.psycopg_any import IsolationLevel
from django.db.models import F


def work():
    from shop.models import Customer, Order

    connection.ensure_connection()
    connection.connection.add_notice_handler(lambda notice: print("notice", notice.message_primary))
    first = Customer.objects.count() * 100 + Order.objects.count()
    ann, bob = Customer.objects.bulk_create(
        Customer(id=uuid.UUID(int=first + n), email=f"{first + n}@example.com") for n in (1, 2)
    )
    orders = Order.objects.bulk_create(Order(customer=who, total=n) for n in range(3) for who in (ann, bob))
    print([order.id for order in orders])
    with transaction.atomic():
        order = Order.objects.create(customer=ann, total=7)
        with connection.cursor() as cursor:
            cursor.execute("SELECT lastval()")
            print(order.id, cursor.fetchone())
        try:
            with transaction.atomic():
                Order.objects.filter(customer=ann).update(note="taken back")
                Customer.objects.create(email=ann.email)
        except IntegrityError as error:
            print(error)
        print(Order.objects.select_for_update().filter(customer=bob).update(total=F("total") + 1))
    print(Order.objects.update_or_create(id=order.id, defaults={"note": "kept"})[1])
    print(bob.delete())
    print(list(Order.objects.order_by("id").values_list()))
    print(connection.introspection.table_names())
    call_command("inspectdb")


url, isolation, action = urlsplit(sys.argv[1]), sys.argv[2], sys.argv[3]
database = {
    "ENGINE": "django.db.backends.postgresql",
    "HOST": url.hostname,
    "PORT": url.port,
    "USER": url.username,
    "PASSWORD": url.password,
    "NAME": url.path[1:],
    "OPTIONS": {"isolation_level": IsolationLevel[isolation.upper().replace(" ", "_")]},
}
Path("made").mkdir(exist_ok=True)
Path("made/__init__.py").touch()
settings.configure(
    INSTALLED_APPS=["shop"], DATABASES={"default": database}, MIGRATION_MODULES={"shop": "made"}
)
django.setup()
if action == "migrate":
    call_command("makemigrations", interactive=False, name="release", verbosity=0)
    call_command("migrate")
else:
    work()
