"""The second release of the shop renames, retypes, adds and drops columns."""

import os
import uuid

from django.db import models

IS_SECOND = os.environ["SHOP_RELEASE"] == "2"


class Customer(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.CharField(max_length=200 if IS_SECOND else 50, unique=True)
    if IS_SECOND:
        is_active = models.BooleanField(default=True)
    else:
        fax = models.TextField(null=True)


class Order(models.Model):
    id = (models.BigAutoField if IS_SECOND else models.AutoField)(primary_key=True)
    customer = models.ForeignKey(Customer, on_delete=models.CASCADE)
    total = models.IntegerField(db_index=IS_SECOND)
    note = models.TextField(default="", db_column="remark" if IS_SECOND else "note")
